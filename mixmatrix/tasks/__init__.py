"""One folder a domain, and the parts that they share."""
