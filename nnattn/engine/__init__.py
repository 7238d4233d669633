"""Cross-validation for any task. The engine is handed a `Task`, and never looks one up."""
