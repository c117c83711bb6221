"""From what the rules find to what is reported."""
