"""Triple descent. `python -m experiments.triple_descent --help` lists its flags."""

from bvdjax.cli.triple_descent import main

if __name__ == "__main__":
    main()
