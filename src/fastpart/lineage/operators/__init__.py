"""What tasks do to streams of batches. Operators pickle, and know nothing of the plan or the engine."""
