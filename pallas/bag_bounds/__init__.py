"""Turns unchecked offsets into bounds of bags that never decrease and stay within the indices."""
