---
- name: Link the sites
  hosts: plait
  become: true
  gather_facts: false
  roles:
    - plait
