"""One module for each regression family. Each defines `FAMILY`, which `models.registry` lists."""
