"""From files, archives, tables, URLs and the Hub to documents."""
