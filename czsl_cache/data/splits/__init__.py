"""Dividing a data set into train, val and test.

Pairs are held out with all their images, related rows stay together, and every label stays in train. Pairs and
groups are selected by thresholds on hashes of their names, so that the selection does not depend on the order of the
rows, and rarely on the other rows.
"""
