          STATEWARD_MODEL: ${{ vars.STATEWARD_MODEL }}
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
{% if encrypt %}
          STATE_ENCRYPTION_KEY: ${{ secrets.STATE_ENCRYPTION_KEY }}
{% endif %}
