"""One file for each family of rules. `watch.py` lists them in the order that breaks ties."""
