"""Operations on Arrow data that pyarrow lacks, or does not offer for every type."""
