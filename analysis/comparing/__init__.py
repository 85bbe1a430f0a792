"""What compare.py is made of. A comparison is a list of ordinary runs, with no state of its own."""
