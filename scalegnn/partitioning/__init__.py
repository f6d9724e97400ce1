"""Cutting a graph into parts, and storing it part by part."""
