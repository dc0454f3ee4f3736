"""Requests to tokens: the scheduler, sampling, and a reply as a stream."""
