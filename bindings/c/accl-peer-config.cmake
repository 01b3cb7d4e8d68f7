# Defines the targets accl-peer::shared and accl-peer::static.
if(NOT TARGET accl-peer::shared)
    get_filename_component(_accl "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
    add_library(accl-peer::shared SHARED IMPORTED)
    add_library(accl-peer::static STATIC IMPORTED)
    set_target_properties(accl-peer::shared PROPERTIES
        IMPORTED_LOCATION "${_accl}/lib/libaccl_peer_c.so" IMPORTED_NO_SONAME TRUE)
    set_target_properties(accl-peer::static PROPERTIES
        IMPORTED_LOCATION "${_accl}/lib/libaccl_peer_c.a" INTERFACE_LINK_LIBRARIES "pthread;dl;m")
    set_target_properties(accl-peer::shared accl-peer::static PROPERTIES
        INTERFACE_INCLUDE_DIRECTORIES "${_accl}/include")
endif()
