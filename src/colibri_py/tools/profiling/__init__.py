"""Each operation's time, beside what the machine's limits allow it."""
