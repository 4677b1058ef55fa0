"""Triple descent. `python -m experiments.triple_descent --help` lists its flags."""

from bvdjax.cli.random_features import triple_descent as main

if __name__ == "__main__":
    main()
