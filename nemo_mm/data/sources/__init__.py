"""Files of records. A file's kind is told from its content where the content can tell."""
