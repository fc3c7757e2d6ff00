"""From records to token ids and labels, to packed rows with mask blocks."""
