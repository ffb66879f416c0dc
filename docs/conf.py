project = "hopt"
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_mock_imports = ["transformers"]
exclude_patterns = ["_build"]
