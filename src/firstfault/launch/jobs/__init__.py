"""Put launches, configs and scripts together into jobs, and run the rules over them."""
