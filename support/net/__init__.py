"""Kernels, Muon and the record's additions; scoring, adapting, generating and probing."""
