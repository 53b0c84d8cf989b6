"""Render result tables as text, figures, HTML and export formats."""
