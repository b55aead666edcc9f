"""What runs in the converter's process. pdfium reads PDF, and anydoc the other formats but notebooks.

anydoc passes over some of what a reader sees. A module for each format first writes that into the file as plain text.
"""
