"""Run the learning benchmark of the presets."""

from benchmarks.learning import presets

if __name__ == "__main__":
    presets.main()
