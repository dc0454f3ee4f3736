"""`python -m colibri_py`, the same as the `colibri` command."""

from colibri_py.cli import main

if __name__ == "__main__":
    main(prog_name="colibri")
