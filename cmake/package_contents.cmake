# Read by cpack once for each kind of package. The tarball is one archive of everything.
if(CPACK_GENERATOR STREQUAL TGZ)
  list(APPEND CPACK_COMPONENTS_ALL bundle)
  set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
  set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
endif()
