"""One file for each family: its config, its mathematics and its way of chatting."""
