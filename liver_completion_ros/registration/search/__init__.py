"""Rigid poses that a scan may have: Go-ICP, and ICP from many starts."""
