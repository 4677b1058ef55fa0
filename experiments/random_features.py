"""Double descent of random features.

`python -m experiments.random_features --help` lists its flags.
"""

from bvdjax.cli.random_features import double_descent as main

if __name__ == "__main__":
    main()
