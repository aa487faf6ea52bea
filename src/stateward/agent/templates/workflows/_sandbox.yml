      - name: Install the sandbox, if a task runs commands
        run: |
          if grep -rqsiE '^[^#]*\bshell"?:' .github/stateward; then
            sudo apt-get update -q && sudo apt-get install -qy bubblewrap
            sudo sysctl -e kernel.apparmor_restrict_unprivileged_userns=0
          fi
