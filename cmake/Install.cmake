# Installs the public headers, the library that rapt::rapt names, and what find_package(rapt) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(rapt_package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)

set_target_properties(${rapt_library} PROPERTIES EXPORT_NAME rapt)
install(TARGETS ${rapt_library} EXPORT rapt INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/rapt TYPE INCLUDE FILES_MATCHING PATTERN *.hpp)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/rapt)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/rapt-config-version.cmake
                                 VERSION ${rapt_version} COMPATIBILITY SameMinorVersion)
install(EXPORT rapt NAMESPACE rapt:: FILE rapt-targets.cmake DESTINATION ${rapt_package_folder})
install(FILES cmake/rapt-config.cmake ${PROJECT_BINARY_DIR}/rapt-config-version.cmake
        DESTINATION ${rapt_package_folder})
