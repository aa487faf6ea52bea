name: library-2.0.0
on_moved: replan
targets:
  library:
    repository: octo/library
    commit:
      message: Release 2.0.0
      replace:
        - {path: pyproject.toml, old: 'version = "1.4.0"', new: 'version = "2.0.0"'}
  api:
    repository: octo/api
    needs: [library]
    commit: &bump
      message: Use library 2.0.0
      replace: &pin
        - {path: requirements.txt, old: library==1.4.0, new: library==2.0.0}
  worker:
    repository: octo/worker
    needs: [library]
    commit: *bump
  website:
    repository: octo/website
    needs: [library]
    pull_request:
      title: Use library 2.0.0
      replace: *pin
