"""What `kvfold eval` measures, and how it reports that."""
