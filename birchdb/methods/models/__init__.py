"""What a run keeps of its clusters in order to label rows: one file for each kind."""
