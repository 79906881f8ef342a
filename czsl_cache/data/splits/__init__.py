"""Dividing a data set into train, val and test, as a pure function of its rows.

Related rows stay together, and train keeps at least half of each value's rows. Pairs and groups are selected by
thresholds on hashes of their names, so that the selection does not depend on the order of the rows, and rarely on the
other rows.
"""
