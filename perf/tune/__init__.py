"""Times the plans' candidates on this card, and writes the table that the plans read."""
