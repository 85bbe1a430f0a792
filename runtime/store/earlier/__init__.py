"""Reading what earlier releases stored. A new run never comes here for anything of its own."""
