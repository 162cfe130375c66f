#cloud-config
# Joins each instance of a group to a network, under its host's name. The image must have Plait's .deb installed.
#
# Put in the token from: plait invite --reusable --uses 50 --expires 30d --tag worker --ephemeral 10m
# Any process that reaches the cloud's metadata service can read user data, so let the token give little.
write_files:
  - path: /etc/plait/token
    permissions: "0600"
    content: |
      PASTE-THE-TOKEN-HERE

  # At every boot, since an ephemeral site that was away for long has been removed, and must join afresh. The script
  # starts the service itself: an enabled unit would start first, with the old keys.
  - path: /var/lib/cloud/scripts/per-boot/plait
    permissions: "0700"
    content: |
      #!/bin/sh
      set -eu

      # For a network behind the instance, add --route NET here, and --routes-within to the invitation.
      tries=1
      until plait join - </etc/plait/token; do
          status=$?
          if [ -e /var/lib/plait/pki/site.json ]; then
              echo "plait: starting with the keys that this site has" >&2
              break
          fi
          # Status 2 is a mistake here, which waiting does not mend.
          if [ "$status" -eq 2 ] || [ "$tries" -eq 30 ]; then
              exit "$status"
          fi
          tries=$((tries + 1))
          sleep 5
      done
      systemctl restart plait
