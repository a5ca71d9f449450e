"""Announcing and withdrawing the services' prefixes, by their health and an operator's drain."""
