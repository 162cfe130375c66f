---
- name: Check the variables
  ansible.builtin.import_tasks: check.yml

- name: Install
  ansible.builtin.import_tasks: install.yml

- name: Look for the site's keys
  ansible.builtin.stat:
    path: "{{ plait_identity }}"
    get_checksum: false
  register: plait_keys

- name: Make the network
  ansible.builtin.command:
    argv: >-
      {{ ['plait', 'init', '--endpoint=' ~ plait_endpoint]
         + (['--address=' ~ plait_address] if plait_address else [])
         + plait_routes | default([], true) | plait_canonical | map('regex_replace', '^', '--route=') | list
         + ['--', plait_name] }}
    creates: "{{ plait_identity }}"
  when: plait_is_authority and not plait_keys.stat.exists

# Members can join only while it runs.
- name: Run the authority
  ansible.builtin.include_tasks: service.yml
  when: plait_is_authority

- name: Compare the inventory with the network
  ansible.builtin.import_tasks: survey.yml

- name: Change routes and tags
  ansible.builtin.import_tasks: directory.yml

- name: Enrol the members
  ansible.builtin.include_tasks: join.yml
  when: plait_joins

- name: Run the members
  ansible.builtin.include_tasks: service.yml
  when: not plait_is_authority

- name: Wait for the link to the authority
  ansible.builtin.command:
    argv:
      - plait
      - status
      - --wait={{ plait_wait }}
      - --
      - "{{ (plait_sites | selectattr('authority') | first).name }}"
  changed_when: false
  when: not plait_is_authority and not ansible_check_mode
