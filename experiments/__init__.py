"""Experiments on public data. From the checkout, run `python -m experiments.<name> DATA_FOLDER`."""
