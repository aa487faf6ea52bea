      - uses: << checkout >>
        with:
          persist-credentials: false
