"""Tests how tabs in YAML are read and reported, and that what is saved can be read."""

import functools

import pytest

from caffepg.config import config_file, yamltext
from tests.helpers import refused, written


def read(text):
    return config_file.read(written(text, "settings.yaml")).options


def test_a_file_that_indents_with_tabs_alone_is_read_silently(caplog):
    assert read("a:\n\tb:\t'x\ty'\n\tc:\n\t\t- 1\n") == {"a": {"b": "x\ty", "c": [1]}}
    assert not caplog.text


@pytest.mark.parametrize(
    "text, line",
    [
        ("a: 1\n\tb: 2\n", 2),
        ("a:\n  b: 1\n\tc: 2\n", 3),
        ("a:\n\tb: 1\n\n  c: 2\n", 2),
        ("a:\n        b: 1\n\tc: 2\n", 3),
    ],
)
def test_a_tab_that_spoils_the_nesting_is_named(text, line):
    with refused(f"line {line} is indented with a tab"):
        read(text)


@pytest.mark.parametrize("text", ["a:\n\tb: 1\n\tb: 2\n", "a:\n\tb: 1\nc: 2\nd: [\n"])
def test_a_tab_is_not_blamed_for_another_fault(text):
    with refused("line") as error:
        read(text)
    assert "with a tab" not in str(error.value)


def test_nesting_that_depends_on_the_width_of_a_tab_gets_one_warning(caplog):
    for _ in range(2):
        assert read("a:\n  b:\n\tc: 1\n") == {"a": {"b": {"c": 1}}}
    assert caplog.text.count("line 3 is indented with a tab") == 1


def test_what_is_saved_can_be_read_back():
    data = {1: "a\tb", "1": "it's\n\tlong " * 20}
    assert yamltext.parse(yamltext.dump(data), "") == data
    with refused("would be saved", "nesting"):
        yamltext.dump(functools.reduce(lambda inner, _: [inner], range(40), 0))
