"""From files to arrays: tables, text rules, the corpus and word vectors."""
