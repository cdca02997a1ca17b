"""No command replaces or deletes a file that holds the user's work."""

import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import caffepg
from caffepg import cli, own_files

NAMES = st.sampled_from(["a.c", "b.png"])


@given(st.lists(st.tuples(st.sampled_from(["write", "remove", "edit"]), NAMES), max_size=8))
def test_whatever_the_user_has_written_last_survives_and_our_own_files_do_not_pile_up(steps):
    with tempfile.TemporaryDirectory() as name:
        folder, users = Path(name), {}
        kept = set()
        for number, (step, file) in enumerate(steps):
            data = str(number).encode()
            if step == "edit":
                users[file] = data
                (folder / file).write_bytes(data)
            else:
                kept |= {users.pop(file)} if file in users else set()
                own_files.write(folder, {file: data} if step == "write" else {}, [file])
                assert (folder / file).exists() == (step == "write")
        assert {path.read_bytes() for path in folder.glob("*.edited*")} == kept


def test_an_export_and_a_plot_keep_the_users_work(train):
    run = train(out="run")
    caffepg.export(run, "out")
    edited = Path("out/deploy.prototxt").read_text() + "# mine\n"
    Path("out/deploy.prototxt").write_text(edited)
    Path("run/plot.png").write_text("mine")
    for _ in range(2):
        caffepg.export(run, "out")
        assert cli.main(["plot", "run"]) == 0
    assert [x.read_text() for x in sorted(Path().glob("*/*.edited*"))] == [edited, "mine"]
