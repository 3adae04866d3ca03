"""What is wrong with Gatepost right now, gathered in one report that every display reads."""
