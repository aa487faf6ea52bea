  %NAME%:
    repository: %TARGET%
    needs: [%FIRST%]
    pull_request:
      title: Use %FIRST% 2.0.0
      replace:
        - {path: requirements.txt, old: "%FIRST%==1.0.0", new: "%FIRST%==2.0.0"}
