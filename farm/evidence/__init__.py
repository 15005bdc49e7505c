"""`farm evidence`: a record of the checks and measurements that a winner has and has not passed."""
