"""Estimate a job's memory and step time under each parallel layout, without loading weights."""
