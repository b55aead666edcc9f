"""`Cache`, which dresses sequences as a padded batch, and the calls that take one."""
