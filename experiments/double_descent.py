"""The main job. `python -m experiments.double_descent --help` lists its flags and presets."""

from bvdjax.cli.double_descent import main

if __name__ == "__main__":
    main()
