---
- name: Set up the service
  # In check mode, a new site has neither a file nor a unit to look at.
  when: plait_keys.stat.exists or not ansible_check_mode
  block:
    - name: Write the settings
      ansible.builtin.lineinfile:
        path: "{{ plait_file }}"
        regexp: ^\s*{{ item.key }}\s*=
        line: "{{ item.key }} = {{ (item.value if item.key == 'metrics' else item.value | bool) | to_json }}"
        insertafter: ^\s*\[site\]
        validate: plait check --file %s
      loop: "{{ plait_settings | dict2items }}"
      register: plait_written
      # The file may hold a proxy's password.
      diff: false

    - name: Start the service
      ansible.builtin.systemd_service:
        name: plait
        enabled: true
        state: started
      register: plait_service

    # Not a handler: a later failure would skip that, and the next run would find the file as it should be.
    - name: Put changes into force
      vars:
        plait_changed_keys: "{{ plait_written.results | select('changed') | map(attribute='item.key') | list }}"
        plait_restarts: "{{ 'metrics' in plait_changed_keys or plait_joined | default({}) is changed }}"
      ansible.builtin.systemd_service:
        name: plait
        state: "{{ 'restarted' if plait_restarts else 'reloaded' }}"
      when:
        - plait_restarts or plait_changed_keys | length > 0
        - plait_service.status.ActiveState == 'active'
