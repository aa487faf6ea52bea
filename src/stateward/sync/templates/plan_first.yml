  %NAME%:
    repository: %TARGET%
    commit:
      message: Release 2.0.0
      replace:
        - {path: pyproject.toml, old: 'version = "1.0.0"', new: 'version = "2.0.0"'}
