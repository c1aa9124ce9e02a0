<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS loses best-effort messages that exceed its shared memory, which is half a megabyte by default.
     Set FASTRTPS_DEFAULT_PROFILES_FILE to this file for the camera's node as well as the bridge. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>this_computer</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>other_computers</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_images" is_default_profile="true">
    <rtps>
      <useBuiltinTransports>false</useBuiltinTransports>
      <userTransports>
        <transport_id>this_computer</transport_id>
        <transport_id>other_computers</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
